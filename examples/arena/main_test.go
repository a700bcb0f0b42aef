package main

import "testing"

func TestAnAliasIsNotListenedOnTwice(t *testing.T) {
	t.Setenv("BERTH_PORT_STATUS", "7100")
	t.Setenv("BERTH_PORT_METRICS", "7100")
	t.Setenv("BERTH_PORT_TOOL3", "7101")
	got := ""
	for _, tool := range tools(newGame("test")) {
		got += tool.name + tool.address + " "
	}
	if want := "status:7100 admin:7101 "; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
