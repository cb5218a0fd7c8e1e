"""The log reader, which finds the first real failure in a server's log.

`reader` decodes the log, `lines` strips each line's prefixes, `incidents` groups lines into tracebacks and native
faults, and `rootcause` chooses among those. The patterns that recognise each kind of crash are in `kinds`,
and those for the host's own problems in `host`. `dump` and `kernel` read details: the step that failed, and the
kernel that faulted.
"""
