//go:build !unix

package client

import "net"

// Without a way to check an idle connection, all calls go through an http.Transport.
const canTellQuiet = false

func quiet(net.Conn) bool { return false }
