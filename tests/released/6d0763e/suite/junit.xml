<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="3" failures="0" errors="1" skipped="0" time="9.8" name="crashladder">
  <testsuite tests="1" failures="0" errors="0" skipped="0" time="8.4" name="healthy">
    <testcase classname="healthy" name="healthy" time="8.4">
      <system-out>No failure in 4 trials of prompt_tokens 111 to 114.
With 2 trials of a value, a failure that comes up to 78% of the time could have been missed (at 95% confidence).
Values passed on as few as 1 boot, so a fault that only some boots have could have been missed.
Raise repeats to catch a rarer failure.</system-out>
    </testcase>
  </testsuite>
  <testsuite tests="1" failures="0" errors="0" skipped="0" time="1.4" name="known">
    <testcase classname="known" name="known" time="1.4">
      <system-out>Boundary: prompt_tokens 112 passes and 113 fails (confirmed).
The engine dies: IndexError: index out of range in self in forward_static.
This is what the scenario expects.
112 passed on 1 boot, and 113 failed on 2 boots.
Confidence: 99.8% that the edge is between 112 and 113, assuming that the fault has a single edge.</system-out>
    </testcase>
  </testsuite>
  <testsuite tests="1" failures="0" errors="1" skipped="0" time="0.0" name="broken">
    <testcase classname="broken" name="broken" time="0.0">
      <error type="not-tested" message="not tested: /tmp/crashladder-saved/broken.yaml:1: server.model: this is required">/tmp/crashladder-saved/broken.yaml:1: server.model: this is required
</error>
    </testcase>
  </testsuite>
</testsuites>
