<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="3" failures="0" errors="1" skipped="0" time="2.8" name="crashladder">
  <testsuite tests="1" failures="0" errors="0" skipped="0" time="0.6" name="healthy">
    <testcase classname="healthy" name="healthy" time="0.6">
      <system-out>No failure in 4 trials of prompt_tokens 111 to 114.
With 2 trials of a value, a failure that comes up to 78% of the time could have been missed (at 95% confidence). Raise repeats to lower that.</system-out>
    </testcase>
  </testsuite>
  <testsuite tests="1" failures="0" errors="0" skipped="0" time="2.2" name="known">
    <testcase classname="known" name="known" time="2.2">
      <system-out>Boundary: prompt_tokens 112 passes and 113 fails (confirmed).
The engine dies: IndexError: index out of range in self in forward_static (python-exception).
This is what the scenario expects.
It failed in 2 of 2 trials. The passing side is clean with 99.7% confidence, assuming that each try of a failing value fails independently, at one rate.</system-out>
    </testcase>
  </testsuite>
  <testsuite tests="1" failures="0" errors="1" skipped="0" time="0.0" name="broken">
    <testcase classname="broken" name="broken" time="0.0">
      <error type="not-tested" message="not tested: /tmp/crashladder-saved/broken.yaml:1: server.model: this is required">/tmp/crashladder-saved/broken.yaml:1: server.model: this is required
</error>
    </testcase>
  </testsuite>
</testsuites>
