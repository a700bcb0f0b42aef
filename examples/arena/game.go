package main

import (
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
)

const highest = 100

// game has everybody guess at one number. Whoever finds it wins the round.
type game struct {
	name string

	mu      sync.Mutex
	secret  int
	round   int
	guesses int
}

func newGame(name string) *game {
	g := &game{name: name}
	g.nextRound()
	return g
}

func (g *game) nextRound() { g.round, g.secret = g.round+1, 1+rand.N(highest) }

// serve answers each datagram with one. Replies are short, because a public
// UDP port that says more than it hears lends itself to floods.
func (g *game) serve(conn net.PacketConn) error {
	buffer := make([]byte, 1500)
	for {
		n, player, err := conn.ReadFrom(buffer)
		if err != nil {
			return err
		}
		_, _ = conn.WriteTo([]byte(g.play(string(buffer[:n]))+"\n"), player) // the player will try again
	}
}

func (g *game) play(move string) string {
	guess, err := strconv.Atoi(strings.TrimSpace(move))
	if err != nil {
		return fmt.Sprintf("guess 1-%d", highest)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.guesses++
	switch {
	case guess < g.secret:
		return "higher"
	case guess > g.secret:
		return "lower"
	}
	log.Printf("round %d is won: it was %d", g.round, g.secret)
	g.nextRound()
	return "you win"
}

// page answers with the text that render makes of the game.
func (g *game) page(render func() string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		g.mu.Lock()
		text := render()
		g.mu.Unlock()
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		fmt.Fprint(w, text)
	})
}

func (g *game) status() http.Handler {
	return g.page(func() string { return fmt.Sprintf("%s is in round %d\n", g.name, g.round) })
}

func (g *game) metrics() http.Handler {
	return g.page(func() string {
		return fmt.Sprintf("arena_rounds_total %d\narena_guesses_total %d\n", g.round, g.guesses)
	})
}

// admin gives the game away, which is why only the office may reach it.
func (g *game) admin() http.Handler {
	return g.page(func() string { return fmt.Sprintf("the number is %d\n", g.secret) })
}
