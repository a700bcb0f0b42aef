// Command etcd is the etcd release that Berth embeds, as a program of its own,
// for tests that need an external cluster.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }
