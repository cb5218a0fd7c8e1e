"""What every package uses: errors, files, text, masking, signals and shared terms."""
