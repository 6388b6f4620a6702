"""`profile` and `profile_loader`: where the time goes, why, and what measurably helps."""
