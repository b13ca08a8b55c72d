"""Well-known architectures at their published widths, untrained, in the forms that Paddle's model suites give them."""
