"""Many runs, each recorded once."""
