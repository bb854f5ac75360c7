"""What a run tells its user. A new report implements `report.Report`, and joins the list in `choice.make_reports`."""
