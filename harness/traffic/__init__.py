"""What a probe sends, as data. `apis/`, `checks/` and `content/` have one file for each of their kind."""
