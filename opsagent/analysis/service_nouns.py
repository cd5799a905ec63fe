"""Everyday Chinese nouns for services with English names. One counts where that service exists."""

NOUNS = {
    "订单": ["order"],
    "支付": ["payment", "pay"],
    "库存": ["inventory", "stock"],
    "用户": ["user"],
    "账户": ["account"],
    "购物车": ["cart"],
    "结账": ["checkout"],
    "结算": ["checkout", "settlement"],
    "网关": ["gateway", "api-gateway"],
    "前端": ["frontend"],
    "搜索": ["search"],
    "商品": ["product"],
    "通知": ["notification"],
    "邮件": ["email", "mail"],
    "认证": ["auth"],
    "物流": ["shipping", "logistics"],
    "推荐": ["recommendation"],
}
