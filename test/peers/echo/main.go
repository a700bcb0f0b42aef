// Echo answers on the TCP and UDP port, or ADDRESS:PORT, that its argument names.
// It is all that the tests' container images hold.
// With "check", it tests that a file exists.
package main

import (
	"io"
	"log"
	"net"
	"os"
	"strings"
)

func main() {
	if os.Args[1] == "check" {
		_, err := os.Stat(os.Args[2])
		must(err)
		return
	}
	address := os.Args[1]
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	listener, err := net.Listen("tcp", address)
	must(err)
	packets, err := net.ListenPacket("udp", address)
	must(err)
	go echoPackets(packets)
	for {
		conn, err := listener.Accept()
		must(err)
		go func() {
			_, _ = io.Copy(conn, conn) // until the caller leaves
			_ = conn.Close()
		}()
	}
}

func echoPackets(conn net.PacketConn) {
	for buffer := make([]byte, 1500); ; {
		n, from, err := conn.ReadFrom(buffer)
		must(err)
		_, _ = conn.WriteTo(buffer[:n], from) // the caller tries again
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
