"""`report.html`: one offline file. Python gathers its data, and `page/` draws it."""
