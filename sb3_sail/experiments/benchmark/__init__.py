"""Many runs, and the report on them."""
