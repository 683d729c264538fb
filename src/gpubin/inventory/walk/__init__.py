"""The walk: it tells formats apart, goes into archives, finds containers and records problems."""
