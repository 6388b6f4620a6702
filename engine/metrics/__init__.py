"""What a run reports to its user: logged metrics, warnings and the HTML report."""
