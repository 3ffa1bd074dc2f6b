"""Networks for light fields."""
