package main

import (
	"strings"

	"github.com/berth/berth/api"
)

// protocolOf reads a protocol as either cloud writes it. One that no range has stays as it is.
func protocolOf(text string) api.Protocol {
	switch text = strings.ToLower(text); text {
	case "6":
		return api.TCP
	case "17":
		return api.UDP
	case "-1", "all":
		return api.TCPUDP
	}
	return api.Protocol(text)
}

func everyPort() api.Spans { return api.Spans{{First: 1, Last: api.MaxPort}} }
