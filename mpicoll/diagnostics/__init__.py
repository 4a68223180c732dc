"""The record of calls, and finding out why a job is stuck."""
