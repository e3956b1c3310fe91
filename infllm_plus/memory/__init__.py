"""Where tokens live: the window and the block cache on the device, the block store on the host, and the index."""
