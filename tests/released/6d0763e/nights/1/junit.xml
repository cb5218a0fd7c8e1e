<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="1" failures="0" errors="0" skipped="0" time="1.6" name="crashladder">
  <testsuite tests="1" failures="0" errors="0" skipped="0" time="1.6" name="open">
    <testcase classname="open" name="open" time="1.6">
      <system-out>Boundary: prompt_tokens 112 passes and 113 fails (confirmed).
The engine dies: IndexError: index out of range in self in forward_static.
112 passed on 2 boots, and 113 failed on 2 boots.
Confidence: 99.8% that the edge is between 112 and 113, assuming that the fault has a single edge.</system-out>
    </testcase>
  </testsuite>
</testsuites>
