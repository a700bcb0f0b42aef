package firewall

import "github.com/berth/berth/api"

// Health is what the kernel tells of the rules that are in force.
type Health struct {
	// Drops counts the packets that each range has dropped since the table was last built.
	Drops map[string]uint64
	// Unlimited counts likewise those that got past a range's limits, since it could count no more callers.
	Unlimited map[string]uint64
	// Stopped are forwarded ports that other hosts do not get through.
	Stopped api.PortSet
	// Opened are the numbers that an operator has opened by hand.
	Opened api.Spans
	// Losses say what is not in force because the kernel lacks a feature.
	Losses []Loss
	// DockerGap says why the range of other ports cannot tell the sockets of a Docker that runs, if it cannot.
	DockerGap string
}

// Loss is a part of the rules that is not in force at some numbers.
type Loss struct {
	Ports api.Spans
	Text  string
}
