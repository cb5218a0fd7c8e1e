<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="2" failures="1" errors="0" skipped="0" time="0.0" name="crashladder">
  <testsuite tests="2" failures="1" errors="0" skipped="0" time="0.0" name="hunted">
    <testcase classname="hunted" name="typeerror-in-gumbel_sample" time="0.0">
      <failure type="regressed" message="regressed: The engine dies: TypeError: a sampler was given the wrong thing in gumbel_sample. Inconclusive: its share of the hunt's time or boots was used up. So far, prompt_tokens 1 fails. To finish it, in the hunt's folder: crashladder run bugs/typeerror-in-gumbel_sample/scenario.yaml --resume --out bugs/typeerror-in-gumbel_sample. The hunt then kept out requests with top_k, prompt_tokens 32, max_tokens 4. It also came in boot 4, so the hunt kept out requests with top_k, prompt_tokens 32, max_tokens 4 to 60.">The engine dies: TypeError: a sampler was given the wrong thing in gumbel_sample. Inconclusive: its share of the hunt's time or boots was used up. So far, prompt_tokens 1 fails. To finish it, in the hunt's folder: crashladder run bugs/typeerror-in-gumbel_sample/scenario.yaml --resume --out bugs/typeerror-in-gumbel_sample. The hunt then kept out requests with top_k, prompt_tokens 32, max_tokens 4. It also came in boot 4, so the hunt kept out requests with top_k, prompt_tokens 32, max_tokens 4 to 60.
</failure>
    </testcase>
    <testcase classname="hunted" name="hunt" time="0.0">
      <system-out>Covered 407 of 1590 combinations of options and edges (84 rejected or cut short, 58 kept out after a failure, 1041 not reached).
</system-out>
    </testcase>
  </testsuite>
</testsuites>
