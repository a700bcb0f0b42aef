// Command berth gives workloads host ports from named ranges, guards them with
// a firewall, and tells proxies where to connect.
package main

import (
	"os"

	"github.com/berth/berth/internal/cli"
)

func main() { os.Exit(cli.Main()) }
