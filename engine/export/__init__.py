"""Handing a backbone to other libraries."""
