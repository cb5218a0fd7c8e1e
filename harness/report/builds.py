"""Words for the builds that `vllm` names: where a failure begins or ends, and how to get one."""

from collections.abc import Iterator

from harness.base.terms import Conclusion
from harness.base.text import Quote, count_of
from harness.records.build import WHEELS, Build
from harness.records.result import Finding, Result, Turn
from harness.releases.builds import of_image
from harness.scenario import versions

_MOST_NAMED = 8


def named(build: Build, quote: Quote) -> str:
    """Return a build's name, with its commit's subject and pull request."""
    subject = f", {quote(build.subject)}" if build.subject else ""
    return quote(build.name) + subject + (f" ({build.pull_request})" if build.pull_request else "")


def _noun_for(build: Build) -> str:
    """Return what a sentence calls a build: a commit, a release, or for the nightly just a build."""
    if build.commit:
        return "commit"
    return "build" if build.version == versions.NIGHTLY else "release"


def sentence(turn: Turn, quote: Quote, *, confirmed: bool) -> str:
    """Say which build is the first bad or the first fixed one, or the last that was seen to fail.

    `turn` has the two builds between which the failure begins or ends, and those between them that were skipped. It is
    "unanswered" if the older one fails and the newer one does not get that far.
    """
    noun = _noun_for(turn.after)
    if turn.kind == "unanswered":
        return f"The last {noun} that was seen to have it is {named(turn.before, quote)}."
    opening = f"The first {'bad' if turn.kind == 'broken' else 'fixed'} {noun} {'is' if confirmed else 'may be'}"
    if not turn.skipped:
        return f"{opening} {named(turn.after, quote)}."
    skipped_names = "; ".join(named(build, quote) for build in turn.skipped[-_MOST_NAMED:])
    more = f"; and {len(turn.skipped) - _MOST_NAMED} more" if len(turn.skipped) > _MOST_NAMED else ""
    which_skipped = "the one" if len(turn.skipped) == 1 else f"one of the {len(turn.skipped)}"
    return f"{opening} {named(turn.after, quote)}, or else {which_skipped} skipped before it: {skipped_names}{more}."


def remarks(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield the sentences about a search over builds: where the failure begins or ends, and what else changes there."""
    if finding.axis == versions.AXIS and finding.conclusion == Conclusion.NO_FAILURE and len(finding.tested) > 1:
        yield f"{count_of(len(finding.tested), 'build')} were tried, and any other between them may still fail."
    if not (turn := finding.turn):
        return
    yield sentence(turn, quote, confirmed=finding.confirmed)
    if turn.kind == "unanswered":
        skipped = f", after {count_of(len(turn.skipped), 'build')} without a wheel," if turn.skipped else ""
        why = "It serves the request" if finding.fix_doubt else "It gave no answer"
        yield f"The next{skipped} is {named(turn.after, quote)}. {why}, which is no proof of a fix."
    yield from other_packages(turn, quote)


def other_packages(turn: Turn, quote: Quote) -> Iterator[str]:
    """Yield a sentence that names the other packages that differ between the two builds of `turn`, if any do."""
    if turn.packages and turn.kind != "unanswered":  # "unanswered" shows no change to explain
        more = f" and {len(turn.packages) - _MOST_NAMED} more" if len(turn.packages) > _MOST_NAMED else ""
        listed = ", ".join(map(quote, turn.packages[:_MOST_NAMED]))
        yield f"Other packages change there too, and may be the cause: {listed}{more}."


def how_to_install(finding: Finding, quote: Quote) -> Iterator[str]:
    """Tell the reader of a launch where its vLLM comes from, if crashladder installed it from a commit's wheel."""
    environment = finding.environment
    if environment and environment.vllm and environment.commit and not environment.image:
        command = f"uv pip install vllm --extra-index-url {WHEELS}/{environment.laid_over or environment.commit}"
        copied_files = (
            f", with the Python files of {quote(environment.commit)} copied over it" if environment.laid_over else ""
        )
        yield f"Its vLLM is that of {quote(command)}{copied_files}."


def next_step(finding: Finding) -> Iterator[str]:
    """Say how to go on from two releases to the commits between them."""
    if (turn := finding.turn) and turn.before.version and turn.after.version:
        yield f"To find the commit, run it again with: --set vllm={turn.before.version}..{turn.after.version}"


def after_images(result: Result) -> Iterator[str]:
    """For each boundary between two images, yield the command that finds the commit, or why it cannot be found."""
    revision_by_image = {}
    for boot in result.boot_log:
        if environment := boot.environment:
            revision_by_image[environment.image] = Build(
                version=boot.version, commit=environment.commit, image=environment.image
            ).revision
    for finding in result.findings:
        if finding.axis != "image" or finding.conclusion != Conclusion.BOUNDARY:
            continue
        images = [finding.passes_at, finding.fails_at]
        if finding.small_values_fail:  # the failing image is the older one
            images.reverse()
        older, newer = (revision_by_image.get(image) or _release_in(image) for image in images)
        if older and newer and older != newer:
            yield f"To find the commit, run it again with: --set vllm={older}..{newer}"
        elif older and newer:
            yield "Both images name the same commit of vLLM, so look at what else they hold."
        else:
            unknown = images[1] if older else images[0]
            yield f"The commit cannot be bisected, because {unknown} does not say which one it has."


def _release_in(image: str) -> str | None:
    """Return the release in one of vLLM's own images, or None for any other image."""
    build = of_image(image)
    return build.facts.release if build.is_stock else None
