package api

import (
	"cmp"
	"net"
	"net/netip"
	"strconv"
	"time"
)

// ServerAddress is where a cluster's hosts reach one of its servers. As text it is HOST:PORT.
type ServerAddress struct {
	// Host is an IP address, or the host name of a server whose address changes.
	Host string
	Port uint16
}

// IsValid reports whether the address is set.
func (a ServerAddress) IsValid() bool { return a.Host != "" }

// IP returns the zero Addr for a host name.
func (a ServerAddress) IP() netip.Addr {
	ip, _ := netip.ParseAddr(a.Host)
	return ip
}

func (a ServerAddress) String() string { return net.JoinHostPort(a.Host, strconv.Itoa(int(a.Port))) }

// Compare orders addresses by host, and then by port.
func (a ServerAddress) Compare(b ServerAddress) int {
	return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.Port, b.Port))
}

// MarshalText gives no text for the zero address.
func (a ServerAddress) MarshalText() ([]byte, error) {
	if !a.IsValid() {
		return nil, nil
	}
	return []byte(a.String()), nil
}

// UnmarshalText reads what MarshalText writes.
func (a *ServerAddress) UnmarshalText(text []byte) error {
	if *a = (ServerAddress{}); len(text) == 0 {
		return nil
	}
	host, port, _ := net.SplitHostPort(string(text)) // both are empty after an error
	number, err := strconv.ParseUint(port, 10, 16)
	if _, noIP := netip.ParseAddr(host); err != nil || noIP != nil && CheckName("host", host) != nil {
		return Errorf(CodeInvalid, "%q is not HOST:PORT", text)
	}
	*a = ServerAddress{host, uint16(number)}
	return nil
}

// MaxInvite is the longest that an invite lasts.
const MaxInvite = Duration(24 * time.Hour)

// Cluster is what a host needs to reach the servers.
type Cluster struct {
	// ID never changes, and tells one cluster from another.
	ID string `json:"id"`
	// First is the node that began it.
	First string `json:"first"`
	// Servers are the addresses of their APIs, which have TLS.
	Servers []ServerAddress `json:"servers"`
	// CA has the certificates to trust, in PEM. The first signs.
	CA string `json:"ca"`
	// Tag changes when anything else does.
	Tag string `json:"tag"`
}

// HostRequest turns the caller's invite into the credential of a host.
type HostRequest struct {
	Node string `json:"node"`
	// Secret is chosen by the host, so that a lost reply loses nothing.
	Secret string `json:"secret"`
	// Server keeps the invite's right to become a server.
	Server bool `json:"server,omitzero"`
}

// SeatRequest asks that the caller's host be added to the servers.
type SeatRequest struct {
	// Address is that of its API. The next port is for the other servers, and both must be open already.
	Address ServerAddress `json:"address"`
}

// Seat is what a host needs to start as a server.
type Seat struct {
	// Members are the addresses of all servers, the new one included.
	Members []ServerAddress `json:"members"`
	// Authority is the cluster's CA, with its key.
	Authority []byte `json:"authority"`
}

// MemberRole is a server's part in the embedded etcd.
type MemberRole string

// The roles of members.
const (
	Leader   MemberRole = "leader"
	Follower MemberRole = "follower"
	// Learner is joining, and has no vote yet.
	Learner MemberRole = "learner"
)

// Member describes a server of a cluster on the embedded etcd.
type Member struct {
	Address ServerAddress `json:"address"`
	Role    MemberRole    `json:"role"`
	// Away is set if it does not answer the server that was asked.
	Away bool `json:"away,omitzero"`
	// CA counts the cluster's CAs up to the one that signed its certificate,
	// and OldestCA up to the oldest that it trusts. They are zero if it has not told.
	CA       int `json:"ca,omitzero"`
	OldestCA int `json:"oldestCA,omitzero"`
}

// QuorumWarning returns what is wrong with a cluster of this many servers, or "".
func QuorumWarning(servers int) string {
	if servers == 2 {
		return "two servers are no safer than one, since changes stop when either is down; three outlast the loss of one"
	}
	return ""
}
