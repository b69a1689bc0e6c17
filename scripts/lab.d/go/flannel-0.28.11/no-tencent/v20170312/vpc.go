// Package vpc stands in for Tencent Cloud's client, which the Go module proxy did not serve. Only flannel's backend for
// that cloud imports it. It has just enough for that backend to compile, and every call fails.
package vpc

import "errors"

var errLeftOut = errors.New("this build of flannel has no backend for Tencent Cloud")

type Filter struct {
	Name   *string
	Values []*string
}

type Route struct {
	RouteId, DestinationCidrBlock, GatewayId, GatewayType, RouteType *string
	Enabled                                                          *bool
}

type Message struct {
	Filters          []*Filter
	RouteTableId     *string
	Routes, RouteSet []*Route
	RouteTableSet    []*Message
	Response         *Message
}

func NewDescribeRouteTablesRequest() *Message { return &Message{} }
func NewDeleteRoutesRequest() *Message        { return &Message{} }
func NewCreateRoutesRequest() *Message        { return &Message{} }

type Client struct{}

func NewClientWithSecretId(_, _, _ string) (Client, error)    { return Client{}, errLeftOut }
func (Client) DescribeRouteTables(*Message) (*Message, error) { return nil, errLeftOut }
func (Client) DeleteRoutes(*Message) (*Message, error)        { return nil, errLeftOut }
func (Client) CreateRoutes(*Message) (*Message, error)        { return nil, errLeftOut }
