"""The group word problem: the fewest layers that track a running product (docs/groups.md)."""
