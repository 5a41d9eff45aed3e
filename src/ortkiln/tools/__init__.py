"""What can be done with a whole model, one file for each verb."""
