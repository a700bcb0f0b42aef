package server

import (
	"strconv"

	"github.com/berth/berth/api"
)

// exchangeProtocol answers a caller that gives the number of its protocol, as agents do.
func (c *call) exchangeProtocol() error {
	text := c.r.Header.Get(api.ProtocolHeader)
	if text == "" {
		return nil
	}
	c.w.Header().Set(api.ProtocolHeader, strconv.Itoa(api.ProtocolVersion))
	if theirs, _ := strconv.Atoi(text); theirs < api.OldestAgentProtocol { // what is no number counts as 0
		return errAgentTooOld(theirs)
	}
	return nil
}

// errAgentTooOld has the code with which a client goes on to its next server.
func errAgentTooOld(protocol int) error {
	return api.Errorf(api.CodeUnavailable, "this agent speaks protocol %d, and the server needs %d or later; upgrade this agent. Its rules stay as they are", protocol, api.OldestAgentProtocol)
}
