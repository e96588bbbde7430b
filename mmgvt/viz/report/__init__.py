"""report.html: what is gathered during a run, and the page that shows it. It needs no toolbox."""
