// Arena is a small game server that takes its ports from Berth: a guessing
// game over UDP, and three HTTP ports for the people who run it.
//
//	$ nc -u 127.0.0.1 7000
//	50
//	higher
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
	log.Print("stopped")
}

// address returns where to listen for a port that goes by either name: the one
// in berth.yaml, or the one that is usual in an Agones GameServer.
func address(name, agonesName string) string {
	if port := cmp.Or(os.Getenv("BERTH_PORT_"+strings.ToUpper(name)), os.Getenv("BERTH_PORT_"+strings.ToUpper(agonesName))); port != "" {
		return ":" + port
	}
	return ""
}

type tool struct {
	name, address string
	handler       http.Handler
}

// tools returns those that were given a port. Where one's name is an alias of
// another's port, the first has it.
func tools(g *game) (given []tool) {
	taken := map[string]bool{}
	for i, t := range []tool{{name: "status", handler: g.status()}, {name: "metrics", handler: g.metrics()}, {name: "admin", handler: g.admin()}} {
		if t.address = address(t.name, fmt.Sprint("tool", i+1)); t.address != "" && !taken[t.address] {
			given, taken[t.address] = append(given, t), true
		}
	}
	return given
}

func run(ctx context.Context) error {
	gameAddress := address("game", "default")
	if gameAddress == "" {
		return errors.New("BERTH_PORT_GAME is not set; start the arena with: berth run --port game,protocol=udp -- ./arena")
	}
	players, err := net.ListenPacket("udp", gameAddress)
	if err != nil {
		return err
	}
	g := newGame(cmp.Or(os.Getenv("BERTH_CLAIM"), "arena"))
	failed := make(chan error, 4)
	go func() { failed <- g.serve(players) }()
	open := []string{"game on udp " + gameAddress}
	for _, tool := range tools(g) {
		l, err := net.Listen("tcp", tool.address)
		if err != nil {
			return err
		}
		go func() { failed <- (&http.Server{Handler: tool.handler, ReadHeaderTimeout: 10 * time.Second}).Serve(l) }()
		open = append(open, tool.name+" on http "+tool.address)
	}
	log.Print("listening: ", strings.Join(open, ", "))
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}
