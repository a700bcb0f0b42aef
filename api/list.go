package api

import (
	"net/netip"
	"time"
)

// List is one page of a listing, in order of name.
type List[T any] struct {
	Items []T `json:"items"`
	// Next, unless empty, is the value of "after" that gives the next page.
	Next string `json:"next"`
}

// ClaimFilter narrows a listing of claims. Empty fields match everything.
type ClaimFilter struct {
	Node    string
	Service string
	Range   string
	// ManagedBy matches observed claims by their manager, and the others as "berth".
	ManagedBy Manager
	// Port matches the claims that hold this number, and with Range, hold it in that range.
	Port HostPort
	// Protocol narrows Port to TCP or UDP.
	Protocol Protocol
	// Search matches part of a claim's name, service or node, in any letter case.
	Search string
}

// Server is a running server, as it last announced itself.
type Server struct {
	// Name is the node of a member. Otherwise it has the host's name and the address of the API.
	Name       string `json:"name"`
	Version    string `json:"version"`
	XDSStreams int    `json:"xdsStreams"`
	// CertificateExpires is zero for a server without TLS.
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
	// Member is zero for a server that is in no cluster of berth up's.
	Member Member `json:"member,omitzero"`
}

// CertificateNotice is how long before its end a server's certificate is warned of.
const CertificateNotice = 14 * 24 * time.Hour

// Info describes a server, and the caller as that server sees it.
type Info struct {
	Version string `json:"version"`
	// Node is the server's own node under "berth up", or for a joined host the caller's.
	Node string `json:"node,omitempty"`
	// XDS is the address on which the server listens for xDS streams.
	XDS string `json:"xds,omitempty"`
	// Epoch changes when a backup is restored.
	Epoch string `json:"epoch"`
	// Incomplete says why live claims may be missing, if they may: the cluster
	// has never been configured, or is recovering from lost data.
	Incomplete string `json:"incomplete,omitempty"`
	// Address is the caller's, as [Me] would be. It is absent if the server cannot tell.
	Address netip.Addr `json:"address,omitzero"`
	// Expires is when the caller's token or sign-in ends.
	Expires time.Time `json:"expires,omitzero"`
	// Person is set if the caller has signed in.
	Person bool `json:"person,omitzero"`
	// Token, Role and ManagedBy are the caller's.
	Token     string  `json:"token"`
	Role      Role    `json:"role"`
	ManagedBy Manager `json:"managedBy,omitempty"`
}
