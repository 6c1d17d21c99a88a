"""Where other libraries meet ours."""
