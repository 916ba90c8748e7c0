"""Stores: folders on a disk or in a bucket, behind the small protocols of `store`."""
