"""Shooting: choosing an action by rolling out many futures."""
