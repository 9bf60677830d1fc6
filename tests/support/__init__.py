"""What the tests share: a real cluster seen through plain HTTP, and an independent recount."""
