"""Where idle caches go when the device's pool is full, and what keeps all caches across a restart.

| module | job |
|---|---|
| `assembly` | Builds the parts that the server's flags ask for |
| `residency` | Chooses which caches leave the device, and brings back those that a request names |
| `mover` | Moves pages between the device, the host and the disk; `copies` is its threads' side |
| `disk` | The state folder's page files |
| `sync` | Saves changed caches and marks them; `records` and `index` are what it writes |
| `recovery` | Makes caches of those records at start |
"""
