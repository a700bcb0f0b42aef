package client

import (
	"context"
	"net/http"
	"strconv"

	"github.com/berth/berth/api"
)

// History returns all pages of what was in force in a period, as one.
func (c *Client) History(ctx context.Context, f api.HistoryFilter) (api.HistoryPage, error) {
	query := params("node", f.Node, "source", string(f.Source), "since", f.Since, "limit", "10000")
	if f.Port != 0 {
		query.Set("port", strconv.Itoa(int(f.Port)))
	}
	all := api.HistoryPage{Items: []api.HistoryEntry{}}
	for {
		page, err := call[api.HistoryPage](ctx, c, http.MethodGet, "/v1/history?"+query.Encode(), nil)
		if err != nil {
			return api.HistoryPage{}, err
		}
		if all.Items, all.Incomplete = append(all.Items, page.Items...), page.Incomplete; page.Next == "" {
			return all, nil
		}
		query.Set("after", page.Next)
	}
}
