"""What users and plugins see: parameters, outputs and the plugin protocols."""
