"""The data model: hosts, requests, pools, stored records, and the integer booking between them."""
