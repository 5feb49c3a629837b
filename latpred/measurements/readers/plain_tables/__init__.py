"""latpred's own table of measurements, as it is exported or typed by hand."""
