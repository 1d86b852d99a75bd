"""What every layer uses: errors, files, reports, plots and ranks."""
