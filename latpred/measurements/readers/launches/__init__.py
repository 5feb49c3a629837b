"""What the readers of Nsight and rocprofv3 share: from a list of launches to rows."""
