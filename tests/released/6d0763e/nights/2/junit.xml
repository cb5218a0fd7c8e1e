<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="1" failures="1" errors="0" skipped="0" time="0.7" name="crashladder">
  <testsuite tests="1" failures="1" errors="0" skipped="0" time="0.7" name="open">
    <testcase classname="open" name="open" time="0.7">
      <failure type="fixed" message="fixed: No failure in 18 trials of prompt_tokens 111 to 114.">No failure in 18 trials of prompt_tokens 111 to 114.
With 2 trials of a value, a failure that comes up to 78% of the time could have been missed (at 95% confidence).
Values passed on as few as 1 boot, so a fault that only some boots have could have been missed.
Raise repeats to catch a rarer failure.</failure>
    </testcase>
  </testsuite>
</testsuites>
