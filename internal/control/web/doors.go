package web

import (
	"net/netip"

	"github.com/berth/berth/api"
)

// Doors is a page of the claims that a visitor may be let in to.
type Doors struct {
	// Address is the visitor's, as the server sees it. It is absent if the server cannot tell.
	Address netip.Addr `json:"address,omitzero"`
	// Proxy is set if that seems to be the address of a proxy that is not trusted.
	Proxy bool         `json:"proxy,omitzero"`
	Items []ClaimDoors `json:"items"`
	// Next, unless empty, is the value of "after" that gives the next page.
	Next string `json:"next"`
}

// ClaimDoors is a claim with those of its ports that the visitor may open.
type ClaimDoors struct {
	Name    string `json:"name"`
	UID     string `json:"uid"`
	Service string `json:"service,omitempty"`
	Node    string `json:"node"`
	Ports   []Door `json:"ports"`
}

// Door is one such port.
type Door struct {
	Name     string       `json:"name"`
	Protocol api.Protocol `json:"protocol"`
	// Dial has the addresses that lead to it, a public one first.
	Dial []netip.AddrPort `json:"dial"`
	// Longest is the most seconds for which the visitor may open it.
	Longest int64 `json:"longest"`
	// GrantName is what the visitor's grant from this address is to be called.
	GrantName string `json:"grantName"`
	// Grant is the visitor's own that lets this address in, and Others are the rest of the visitor's.
	Grant  *api.Grant  `json:"grant,omitempty"`
	Others []api.Grant `json:"others,omitempty"`
}
