"""What a problem is: types, layouts, windows and post-ops, as frozen values that validate themselves."""
