package client

import (
	"context"
	"net/http"
	"net/url"
	"strconv"

	"github.com/berth/berth/api"
)

func call[T any](ctx context.Context, c *Client, method, path string, in any) (T, error) {
	var out T
	err := c.do(ctx, request{method: method, path: path, in: in, out: &out})
	return out, err
}

// named makes a call on one object of a collection. It checks the name first,
// since an empty or dotted one would address something else.
func named[T any](ctx context.Context, c *Client, method, kind, name, rest string, in any) (T, error) {
	if err := api.CheckName(kind, name); err != nil {
		var zero T
		return zero, err
	}
	return call[T](ctx, c, method, "/v1/"+kind+"s/"+name+rest, in)
}

func (c *Client) remove(ctx context.Context, kind, name, rest string) error {
	if err := api.CheckName(kind, name); err != nil {
		return err
	}
	return c.do(ctx, request{method: http.MethodDelete, path: "/v1/" + kind + "s/" + name + rest})
}

// list follows a listing through all its pages.
func list[T any](ctx context.Context, c *Client, path string, query url.Values) ([]T, error) {
	all := []T{}
	for {
		page, err := call[api.List[T]](ctx, c, http.MethodGet, path+"?"+query.Encode(), nil)
		if err != nil {
			return nil, err
		}
		if all = append(all, page.Items...); page.Next == "" {
			return all, nil
		}
		query.Set("after", page.Next)
	}
}

// params builds a query from keys and values, leaving out empty values.
func params(pairs ...string) url.Values {
	query := url.Values{}
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			query.Set(pairs[i], pairs[i+1])
		}
	}
	return query
}

// Info describes the server that answers, and the caller's token.
func (c *Client) Info(ctx context.Context) (api.Info, error) {
	return call[api.Info](ctx, c, http.MethodGet, "/v1/info", nil)
}

// RunningServers lists the cluster's servers that have announced themselves lately.
func (c *Client) RunningServers(ctx context.Context) ([]api.Server, error) {
	return list[api.Server](ctx, c, "/v1/servers", params())
}

// Apply sets ranges and service policies, all or nothing.
func (c *Client) Apply(ctx context.Context, a api.Apply) (api.Applied, error) {
	return call[api.Applied](ctx, c, http.MethodPost, "/v1/apply", a)
}

// Ranges lists all ranges.
func (c *Client) Ranges(ctx context.Context) ([]api.Range, error) {
	return list[api.Range](ctx, c, "/v1/ranges", params())
}

// Range gets one range.
func (c *Client) Range(ctx context.Context, name string) (api.Range, error) {
	return named[api.Range](ctx, c, http.MethodGet, "range", name, "", nil)
}

// PutRange creates or replaces a range.
func (c *Client) PutRange(ctx context.Context, r api.Range) (api.Range, error) {
	return named[api.Range](ctx, c, http.MethodPut, "range", r.Name, "", r)
}

// DeleteRange removes a range that no claim uses. A missing one is no error.
func (c *Client) DeleteRange(ctx context.Context, name string) error {
	return c.remove(ctx, "range", name, "")
}

// Usage says how full each range is: on one node, or on all if node is empty.
func (c *Client) Usage(ctx context.Context, node string) ([]api.Usage, error) {
	return list[api.Usage](ctx, c, "/v1/usage", params("node", node))
}

// Nodes lists all nodes.
func (c *Client) Nodes(ctx context.Context) ([]api.Node, error) {
	return list[api.Node](ctx, c, "/v1/nodes", params())
}

// Node gets one node.
func (c *Client) Node(ctx context.Context, name string) (api.Node, error) {
	return named[api.Node](ctx, c, http.MethodGet, "node", name, "", nil)
}

// PutNode creates a node, or replaces all of it but its status. It fails with
// api.CodeRangeInUse if the labels would take a range out of the node's firewall.
func (c *Client) PutNode(ctx context.Context, n api.Node) (api.Node, error) {
	return named[api.Node](ctx, c, http.MethodPut, "node", n.Name, "", n)
}

// ForcePutNode is [Client.PutNode] for an admin who means the node to lose ranges.
func (c *Client) ForcePutNode(ctx context.Context, n api.Node) (api.Node, error) {
	return named[api.Node](ctx, c, http.MethodPut, "node", n.Name, "?force=true", n)
}

// DeleteNode removes a node and frees its claims. A missing one is no error. It
// fails with api.CodeRangeInUse if the node has KeptRanges.
func (c *Client) DeleteNode(ctx context.Context, name string) error {
	return c.remove(ctx, "node", name, "")
}

// ForceDeleteNode is [Client.DeleteNode] for an admin who gives up the node's KeptRanges.
func (c *Client) ForceDeleteNode(ctx context.Context, name string) error {
	return c.remove(ctx, "node", name, "?force=true")
}

// Drain stops a node from taking new claims and withdraws its endpoints, or,
// with drain false, ends that.
func (c *Client) Drain(ctx context.Context, node string, drain bool) (api.Node, error) {
	method := http.MethodDelete
	if drain {
		method = http.MethodPut
	}
	return named[api.Node](ctx, c, method, "node", node, "/drain", nil)
}

// NodePorts lists the held and cooling numbers of a node.
func (c *Client) NodePorts(ctx context.Context, node string) (api.NodePorts, error) {
	return named[api.NodePorts](ctx, c, http.MethodGet, "node", node, "/ports", nil)
}

// RecoverNode lets a node take claims again, without waiting for what was lost. A
// node with KeptRanges or KeptBans needs force, since ports then open. It takes an admin.
func (c *Client) RecoverNode(ctx context.Context, node string, force bool) (api.Node, error) {
	return named[api.Node](ctx, c, http.MethodPost, "node", node, "/recover?force="+strconv.FormatBool(force), nil)
}

// Claims lists the claims that match the filter.
func (c *Client) Claims(ctx context.Context, f api.ClaimFilter) ([]api.Claim, error) {
	return list[api.Claim](ctx, c, "/v1/claims", claimQuery(f))
}

// FirstClaims is [Client.Claims] for no more than limit of them.
func (c *Client) FirstClaims(ctx context.Context, f api.ClaimFilter, limit int) ([]api.Claim, error) {
	query := claimQuery(f)
	query.Set("limit", strconv.Itoa(limit))
	page, err := call[api.List[api.Claim]](ctx, c, http.MethodGet, "/v1/claims?"+query.Encode(), nil)
	return page.Items, err
}

func claimQuery(f api.ClaimFilter) url.Values {
	query := params("node", f.Node, "service", f.Service, "range", f.Range, "managedBy", string(f.ManagedBy), "search", f.Search, "protocol", string(f.Protocol))
	if f.Port != 0 {
		query.Set("port", strconv.Itoa(int(f.Port)))
	}
	return query
}

// Claim gets one claim.
func (c *Client) Claim(ctx context.Context, name string) (api.Claim, error) {
	return named[api.Claim](ctx, c, http.MethodGet, "claim", name, "", nil)
}

// PutClaim makes a claim, or repeats one. To update a claim, change the reply
// and put it again: its UID keeps the call from hitting a successor.
func (c *Client) PutClaim(ctx context.Context, claim api.Claim) (api.Claim, error) {
	return named[api.Claim](ctx, c, http.MethodPut, "claim", claim.Name, "", &claim)
}

// Release frees the claim with this name and uid. A missing one is no error.
// With an empty uid it frees whichever claim has the name now.
func (c *Client) Release(ctx context.Context, name, uid string) error {
	return c.ReleaseBecause(ctx, name, uid, "")
}

// ReleaseBecause is [Client.Release] with a reason for the servers' log.
func (c *Client) ReleaseBecause(ctx context.Context, name, uid, reason string) error {
	if uid == "" {
		// Learn the uid first, so that a retry cannot free a successor.
		claim, err := c.Claim(ctx, name)
		if api.CodeOf(err) == api.CodeNotFound {
			return nil
		} else if err != nil {
			return err
		}
		uid = claim.UID
	}
	return c.remove(ctx, "claim", name, "?"+params("uid", uid, "reason", reason).Encode())
}

// Reservations lists all reservations.
func (c *Client) Reservations(ctx context.Context) ([]api.Reservation, error) {
	return list[api.Reservation](ctx, c, "/v1/reservations", params())
}

// SearchReservations lists those whose names contain the text.
func (c *Client) SearchReservations(ctx context.Context, text string) ([]api.Reservation, error) {
	return list[api.Reservation](ctx, c, "/v1/reservations", params("search", text))
}

// ReserveAll is [Client.Reserve] for up to [api.MaxReservations], all or none.
// Among several, an error's Field starts with "items[i]".
func (c *Client) ReserveAll(ctx context.Context, all []api.Reservation) ([]api.Reservation, error) {
	out, err := call[api.Reservations](ctx, c, http.MethodPost, "/v1/reservations", api.Reservations{Items: all})
	return out.Items, err
}

// Reserve keeps a number on every node. Repeated, it returns the same number
// and replaces the labels and the constraints.
func (c *Client) Reserve(ctx context.Context, r api.Reservation) (api.Reservation, error) {
	return named[api.Reservation](ctx, c, http.MethodPut, "reservation", r.Name, "", r)
}

// PreviewReservation returns what a new reservation would get if the numbers in
// avoid were taken too, or the refusal. It reserves nothing.
func (c *Client) PreviewReservation(ctx context.Context, r api.Reservation, avoid api.Spans) (api.Reservation, error) {
	return named[api.Reservation](ctx, c, http.MethodPost, "reservation", r.Name, "/preview?"+params("avoid", avoid.String()).Encode(), r)
}

// Unreserve frees a reservation. A missing one is no error.
func (c *Client) Unreserve(ctx context.Context, name string) error {
	return c.remove(ctx, "reservation", name, "")
}

// Tokens lists the tokens, without their secrets.
func (c *Client) Tokens(ctx context.Context) ([]api.Token, error) {
	return list[api.Token](ctx, c, "/v1/tokens", params())
}

// CreateToken makes a token. The reply is the only place where its secret shows.
func (c *Client) CreateToken(ctx context.Context, t api.Token) (api.Token, error) {
	if len(c.Servers()) > 1 {
		// This call cannot move on from a server that hangs, so find a live one first.
		if _, err := c.Info(ctx); err != nil {
			return api.Token{}, err
		}
	}
	var out api.Token
	err := c.do(ctx, request{method: http.MethodPost, path: "/v1/tokens", in: t, out: &out, once: true})
	return out, err
}

// PutToken creates or replaces a token whose Secret the caller has chosen.
func (c *Client) PutToken(ctx context.Context, t api.Token) (api.Token, error) {
	return named[api.Token](ctx, c, http.MethodPut, "token", t.Name, "", t)
}

// RevokeToken ends a token. Its claims stay.
func (c *Client) RevokeToken(ctx context.Context, name string) error {
	return c.remove(ctx, "token", name, "")
}
