package main

import (
	"strconv"
	"testing"
)

func TestHalvingWinsARound(t *testing.T) {
	g := newGame("test")
	for low, high := 1, highest; low <= high; {
		guess := (low + high) / 2
		switch reply := g.play(strconv.Itoa(guess) + "\n"); reply {
		case "higher":
			low = guess + 1
		case "lower":
			high = guess - 1
		default:
			if reply != "you win" || g.round != 2 {
				t.Fatalf("got %q in round %d", reply, g.round)
			}
			return
		}
	}
	t.Fatal("the hints led nowhere")
}
