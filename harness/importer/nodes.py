"""Works out over how many nodes a pasted launch runs."""

import math
import re
from typing import Any

from harness.importer.launch import Command, Paste, PastedLaunch

# These say where one node stands among the others. A scenario describes the whole server.
_PLACEMENT = re.compile(
    r"nnodes|node-rank|headless|master-(?:addr|port)|data-parallel-(?:size-local|address|rpc-port|start-rank)"
)
_SIZES = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")
_WITHOUT_RAY = "over several nodes the server runs with --nnodes in place of Ray, so a bug of Ray's will not show"
_NEEDS_RAY = "a run cannot start Ray over several nodes; give --url, or write mp to run with --nnodes in place of Ray"
_CLUSTER = re.compile(
    r"ray start\b[^\n]{0,200}--address|run_cluster\.sh|multi-node-serving|LeaderWorkerSet|RayCluster"
    r"|\b(?:[2-9]|\d\d|two|four)[ -]nodes?\b"
)
_RAY = re.compile(r"\bray start\b|run_cluster\.sh|multi-node-serving|RayCluster")
_SLURM = re.compile(r"(?m)^#SBATCH +(?:--nodes[= ]|-N ?)(\d{1,4})\b")


def of_recipe(recipe: dict[str, Any]) -> tuple[int, bool]:
    """Return the least number of nodes that a recipe asks for, and whether each of its GPUs is a node.

    Recipes are for the DGX Spark, which has one GPU. So each GPU is a node unless the recipe is for one node only.
    """
    least = recipe.get("min_nodes")
    if not isinstance(least, int):
        least = 2 if recipe.get("cluster_only") or recipe.get("mode") == "cluster" else 1
    is_for_one_node = recipe.get("solo_only") or recipe.get("mode") == "solo" or recipe.get("max_nodes") == 1
    return least, not is_for_one_node


def read_wrapper(words: list[str], launch: PastedLaunch) -> None:
    """Set a launch's number of nodes, and any image, from the `words` of the launcher that wraps it.

    Slurm's commands give a count, and others a list of hosts. With neither, launch-cluster.sh puts each GPU on a node
    of its own, unless it has --solo. Its -t names the image.
    """
    text = " ".join(words)
    if count := re.search(r"(?:srun|salloc|sbatch) .*?(?<= )(?:--nodes[= ]|-N ?)(\d{1,4})\b", text[:1000]):
        launch.nodes = int(count[1])
    elif hosts := re.search(r" (?:--nodes|--hosts|-n|-H)[= ]([\w.@-]+(?:, ?[\w.@-]+)+)", text):
        launch.nodes = hosts[1].count(",") + 1
    elif "launch-cluster.sh" in text:
        launch.one_gpu_each = "--solo" not in words
    if "launch-cluster.sh" in text and "-t" in words[:-1]:
        launch.image = words[words.index("-t") + 1]
        launch.container = {"entrypoint": []}  # turns off the image's own entrypoint


def set_count(paste: Paste, launch: PastedLaunch, flags: dict[str, Any]) -> None:
    """Set `launch.nodes` to the number of nodes of the whole server, from --nnodes or from hints in the paste.

    For several nodes, remove from `flags` those that place one node, such as --node-rank. Add a caution then, and also
    if the server only seems to span several.
    """
    text = paste.text
    gpus = math.prod(_count(flags, name) or 1 for name in _SIZES)
    launch.nodes = _count(flags, "nnodes") or _implied_count(text, launch, flags, gpus)
    if launch.nodes == 1 and (of_ray := _ray_nodes(paste.commands, gpus)):
        launch.nodes, launch.guesses["nodes"] = of_ray
    for name in (name for name, value in flags.items() if name.endswith("-lb") and value):
        launch.cautions.append(f"--{name} needs a load balancer: start the servers yourself and give --url")
    if launch.nodes > 1:
        launch.cautions.append(f"this server spans {launch.nodes} nodes; remove server.nodes to run it on one")
        if flags.get("distributed-executor-backend") == "ray":
            launch.cautions.append(_NEEDS_RAY)
        elif "nnodes" not in flags and _RAY.search(text):
            launch.cautions.append(_WITHOUT_RAY)
        _remove_placement(flags, launch)
    elif "headless" in flags or flags.get("nnodes", 1) != 1 or (gpus > 1 and _CLUSTER.search(text)):
        # Here an --nnodes other than 1 is one that gave no count, such as a variable that is not set.
        launch.cautions.append("this server seems to span several nodes, but not how many; set server.nodes")


def _implied_count(text: str, launch: PastedLaunch, flags: dict[str, Any], gpus: int) -> int:
    """Return the largest number of nodes that the launcher, the data-parallel sizes or an #SBATCH line implies.

    `text` is the whole paste, and `gpus` is the number of GPUs that the launch's parallel sizes need.
    """
    counts = [launch.nodes, 1]
    if launch.one_gpu_each:
        counts.append(gpus)
    if ranks_per_node := _count(flags, "data-parallel-size-local"):
        counts.append(_count(flags, "data-parallel-size") // ranks_per_node)
    slurm = _SLURM.search(text)
    if slurm and gpus > 1:  # a server on one GPU is on one node, however many the job has
        counts.append(int(slurm[1]))
    return max(counts)


def _remove_placement(flags: dict[str, Any], launch: PastedLaunch) -> None:
    """Remove the flags that say where one node stands among the others, such as --node-rank, and note that."""
    placement = [name for name in flags if _PLACEMENT.fullmatch(name)]
    for name in placement:
        del flags[name]
    if placement:
        launch.left_out.append(f"{', '.join(f'--{name}' for name in placement)}: server.nodes stands for them")


def _ray_nodes(commands: list[Command], gpus: int) -> tuple[int, int] | None:
    """Return the number of nodes that the paste's `ray start` commands make, and the line of the last.

    One command may stand for every worker, so the GPUs of each node count first. Without a head, or if the nodes
    cannot share the `gpus` evenly, return None.
    """
    starts = [(each, " ".join(each.words)) for each in commands if not each.untaken]
    starts = [(each, text) for each, text in starts if re.search(r"\bray start\b|run_cluster\.sh", text)]
    workers = [each for each, text in starts if re.search("--address|--worker", text) and "--head" not in text]
    if not workers or len(workers) == len(starts):
        return None
    count = 1 + sum(each.load.times or 1 for each in workers)
    if per_node := re.search(r"--num-gpus[= ]([1-9]\d?)\b", starts[-1][1]):
        count = math.ceil(gpus / int(per_node[1]))
    return (count, workers[-1].line) if count > 1 and gpus % count == 0 else None


def _count(flags: dict[str, Any], name: str) -> int:
    """Return the value of a flag that is a whole number above zero, or else 0."""
    value = str(flags.get(name))
    return int(value) if re.fullmatch(r"[0-9]{1,6}", value) else 0
