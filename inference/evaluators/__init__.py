"""What picks among the proposals of `think`."""
