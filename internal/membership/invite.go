package membership

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
)

// invitePrefix lets people and scanners tell what the line is.
const invitePrefix = "berth_invite_"

// Invite is all that a new host needs.
type Invite struct {
	Cluster string              `json:"id"`
	Servers []api.ServerAddress `json:"at"`
	// Pin identifies the servers' CA.
	Pin    string `json:"ca"`
	Secret string `json:"token"`
	// Server and Node repeat what the servers will allow.
	Server bool   `json:"server,omitzero"`
	Node   string `json:"node,omitempty"`
}

// InviteToken returns the token of a new invite. Nodes has the only name that may join with it, if any.
func InviteToken(lasts api.Duration, server bool, nodes ...string) api.Token {
	return api.Token{Name: "invite-" + strings.ToLower(rand.Text()[:6]), Role: api.RoleInvite, For: lasts, Server: server, Nodes: nodes}
}

// NewInvite stores an [InviteToken] through an admin's client.
func NewInvite(ctx context.Context, berth *client.Client, token api.Token) (Invite, error) {
	cluster, err := berth.Cluster(ctx, "")
	if err != nil {
		return Invite{}, err
	}
	ca, err := pki.FirstCertificate("the cluster's CA", []byte(cluster.CA))
	if err != nil {
		return Invite{}, err
	}
	made, err := berth.CreateToken(ctx, token)
	return Invite{Cluster: cluster.ID, Servers: cluster.Servers, Pin: pki.Pin(ca), Secret: made.Secret, Server: token.Server, Node: strings.Join(token.Nodes, "")}, err
}

// Line returns the invite as one word that no shell changes.
func (i Invite) Line() string {
	data, _ := json.Marshal(i) // these types always encode
	return invitePrefix + base64.RawURLEncoding.EncodeToString(data)
}

// ParseInvite reads a line, also one that a terminal or a mail has folded. Its errors do not quote it.
func ParseInvite(line string) (Invite, error) {
	text, ok := strings.CutPrefix(strings.Join(strings.Fields(line), ""), invitePrefix)
	if !ok {
		return Invite{}, errors.New("this is not an invite, which begins with " + invitePrefix + "; make one on a server: berth invite")
	}
	var i Invite
	data, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(data, &i) != nil || len(i.Servers) == 0 || i.Pin == "" || i.Secret == "" {
		return Invite{}, errors.New("the invite is cut short or changed; copy the whole line that berth invite printed")
	}
	return i, nil
}
