# What crashladder runs on a node. It needs bash, coreutils, awk and ip, and is sent anew with each command.
PATH=$PATH:/usr/sbin:/sbin

# Print the node's name, its boot, its addresses and its GPUs.
facts() {
  echo "name $(uname -n)"
  echo "boot $(cat /proc/sys/kernel/random/boot_id)"
  ip -o -4 address | awk '{ sub("/.*", "", $4); print "address", $2, $4 }'
  nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null | sed 's/^/gpu /'
  local log
  log=$(dmesg 2>/dev/null || journalctl --dmesg --quiet --no-pager 2>/dev/null)
  [ -z "$log" ] || echo "kernel-log readable"
  grep 'NVRM: Xid' <<<"$log" | sed 's/^/xid /'
}

# Print the size of each file under a folder, and a hash of the MiB in its middle, which is all of a small one.
describe_files() {
  local folder=$1 name size
  for name in "${@:2}"; do
    size=$(stat -L -c %s -- "$folder/$name" 2>/dev/null) || { echo missing; continue; }
    echo "$size $(dd if="$folder/$name" bs=1M skip=$((size >> 21)) count=1 iflag=fullblock status=none | sha256sum)"
  done
}

# Print each of these paths that does not exist.
missing() {
  local path
  for path; do [ -e "$path" ] || echo "$path"; done
}

# Unpack a tar archive, given in base64, as a new folder. No other run sees it half made.
unpack() {
  local scratch
  mkdir -p -- "${1%/*}" && scratch=$(mktemp -d -p "${1%/*}") || return
  base64 -d <<<"$2" | tar -xz --no-same-owner -C "$scratch" && chmod 755 "$scratch" && mv -T -- "$scratch" "$1"
  rm -rf -- "$scratch"
  [ -d "$1" ]
}

# Print what Docker says of an image, as JSON. If it is here under none of these names, pull it by the last.
describe_image() {
  local name
  for name; do docker image inspect -- "$name" >/dev/null 2>&1 && break; done ||
    docker pull --quiet -- "$name" >/dev/null || return
  docker image inspect -- "$name"
}

# Print the pid, the parent and the name of each live process in these sessions.
in_sessions() {
  cat /proc/[0-9]*/stat 2>/dev/null | awk -v sessions=" $* " '{
    name = $0; sub(/^[^(]*\(/, "", name); sub(/\) [^)]*$/, "", name)
    pid = $1; sub(/.*\) /, "")
    if ($1 != "Z" && index(sessions, " " $4 " ")) print pid, $2, name
  }'
}

# Print the sessions of a boot. vLLM's workers overwrite their environment, so a shell that keeps the mark leads each.
sessions_of() {
  grep -lsxzF "CRASHLADDER_BOOT=$1" /proc/[0-9]*/environ | sed 's/environ$/stat/' | xargs -r cat 2>/dev/null |
    awk '{ sub(/.*\) /, ""); print $4 }' | sort -u
}

pids_in() { in_sessions "$@" | cut -d' ' -f1; }

# Print the inode of each file in this host's /dev/shm that these processes have mapped. A container has its own.
segments_of() {
  local pid device=$(stat -c %d /dev/shm)
  printf -v device %02x:%02x $((device >> 8 & 0xfff)) $((device & 0xff | device >> 12 & 0xfff00))
  for pid; do cat "/proc/$pid/maps" 2>/dev/null; done |
    awk -v device="$device" '$4 == device && $6 ~ "^/dev/shm/" { print $5 }' | sort -u
}

# End what a boot has started on this node, and say so if there was anything. `docker` after the mark adds containers.
clear_boot() {
  local sessions pids containers inode temp=/tmp/crashladder-${1:0:17} deadline=$((SECONDS + 60))
  if [ "${2:-}" = docker ]; then
    containers=$(docker ps --all --quiet --filter "label=crashladder.boot=$1") || return
    [ -z "$containers" ] || { echo found; docker rm --force $containers >/dev/null 2>&1; }
  fi
  sessions=$(sessions_of "$1" | tr '\n' ' ')
  pids=$(pids_in $sessions)
  [ -z "$pids" ] || echo found
  [ ! -d "$temp" ] || segments_of $pids >>"$temp/segments"
  while [ -n "$pids" ]; do  # a killed process can take long to give a GPU's memory back
    kill -KILL $pids 2>/dev/null
    ((SECONDS < deadline)) || { echo "the processes" $pids "do not end" >&2; return 1; }
    sleep 0.05
    pids=$(pids_in $sessions)
  done
  while [ -n "${containers:-}" ] && [ -n "$(docker ps --all --quiet --filter "label=crashladder.boot=$1")" ]; do
    ((SECONDS < deadline)) || { echo "the container $containers cannot be removed" >&2; return 1; }
    sleep 0.2
  done
  for inode in $(sort -u "$temp/segments" 2>/dev/null | grep -vxFf <(cat "$temp/before"; cd /proc && segments_of [0-9]*)); do
    find /dev/shm -maxdepth 1 -inum "$inode" -delete
  done
  rm -rf -- "$temp"
}

# Print the stack of each process of a boot.
stacks_of() {
  local pid
  for pid in $(pids_in $(sessions_of "$1")); do timeout 10 py-spy dump --nonblocking --pid "$pid" 2>/dev/null; done
  true
}

tell() { echo "crashladder: $*" >&2; }

# Lock so many GPUs, the emptiest first, as a run on this node would. Set GPUS to their `uuid` or their `index`.
take_gpus() {
  local used id uuid bus lock file ids=() buses=()
  while IFS=', ' read -r used id uuid bus; do
    ((${#ids[@]} < $1)) || break
    file=/tmp/crashladder-$uuid.lock
    [ -e "$file" ] || (umask 022 && : >"$file")
    exec {lock}<"$file" && flock --nonblock "$lock" && ids+=("$id") buses+=("$bus")
  done < <(nvidia-smi "--query-gpu=memory.used,$2,uuid,pci.bus_id" --format=csv,noheader,nounits \
    ${CUDA_VISIBLE_DEVICES:+"--id=$CUDA_VISIBLE_DEVICES"} | sort -n -s)
  ((${#ids[@]} == $1)) || { tell "refused it needs $1 GPUs, and ${#ids[@]} are free of other runs"; return 1; }
  GPUS=$(IFS=,; echo "${ids[*]}")
  tell "buses ${buses[*]}"
}

# Print the processes in a session that are ranks or engines. What a rank forks has the rank's name for a moment.
ranks_in() {
  in_sessions "$1" | awk '{ parent[$1] = $2; name[$1] = $3 }
    END { for (pid in name) if (name[pid] ~ /^VLLM::/ && name[parent[pid]] != name[pid]) print pid }'
}

available_kib() {
  local name kib
  while read -r name kib _; do [ "$name" != MemAvailable: ] || break; done </proc/meminfo
  AVAILABLE=$kib
}

# Run one member of a server until standard input closes, and then clear it away. That also happens when crashladder
# is killed or the connection ends, and when no line has come for two minutes, as after a reset of the head.
# The member's output goes to standard output, and news of it to standard error.
# Arguments: the mark, `docker` or `process`, the memory guard's floor in KiB, and the command.
member() {
  local mark=$1 kind=$2 floor=$3 temp=/tmp/crashladder-${1:0:17} session= turn=0 heard=$SECONDS pid
  local -A seen=()
  trap '' PIPE
  trap 'turn=-1' HUP INT TERM USR1 USR2
  mkdir -p -m 700 "$temp" && ls -Ai /dev/shm | awk '{ print $1 }' >"$temp/before"
  CRASHLADDER_BOOT=$mark TMPDIR=$temp setsid bash -c \
    'trap - PIPE; "$@" 2>&1; echo "crashladder: exit $?" >&2; exec sleep infinity' member "${@:4}" </dev/null &
  disown
  [ "$kind" = docker ] || session=$!
  tell started
  while ((turn >= 0 && SECONDS - heard < 120)); do
    read -r -t 0.1
    case $? in 0) heard=$SECONDS ;; 1) break ;; esac
    available_kib
    ((AVAILABLE >= floor)) || { tell "memory $AVAILABLE"; break; }
    ((turn < 0 || ++turn % 5)) && continue
    ((${session:-0})) || session=$(docker inspect --format '{{.State.Pid}}' "crashladder-${mark:0:17}" 2>/dev/null)
    ((${session:-0})) || continue
    for pid in "${!seen[@]}"; do
      [ -e "/proc/$pid/exe" ] || grep -qs '^State:.[^Z]' "/proc/$pid/status" && continue
      ((seen[$pid] < 2)) || tell rank-ended
      unset "seen[$pid]"
    done
    for pid in $(ranks_in "$session"); do ((seen[$pid] += 1)); done
    # A process that has ended no longer shows its segments.
    ((turn % 10)) || { segments_of $(pids_in "$session"); cat "$temp/segments"; } 2>/dev/null | sort -u -o "$temp/segments"
  done
  [ "$kind" != docker ] || kill -KILL -- "-$!"  # first its client, which may be about to create the container
  clear_boot "$mark" "$kind" >/dev/null && tell cleared
}
