"""Where a sharded value is held, and how it moves between layouts, engines and processes."""
